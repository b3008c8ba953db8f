# The application starts only on a node whose GPU has passed the smoke test. The image is deploy/Dockerfile's.
apiVersion: v1
kind: Pod
metadata:
  name: my-app
spec:
  initContainers:
    - name: prove-gpu
      image: my-app
      command: [imprint-setup, --require-gpu]
      terminationMessagePolicy: FallbackToLogsOnError
      securityContext: {readOnlyRootFilesystem: true}
      resources: {limits: {nvidia.com/gpu: 1}}
      volumeMounts: [{name: state, mountPath: /state}]
  containers:
    - name: app
      image: my-app
      command: [python, -m, my_app]
      securityContext: {readOnlyRootFilesystem: true}
      resources: {limits: {nvidia.com/gpu: 1}}
      volumeMounts: [{name: state, mountPath: /state, readOnly: true}]
  volumes:
    - {name: state, emptyDir: {}}
