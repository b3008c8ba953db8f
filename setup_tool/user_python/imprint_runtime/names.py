"""ONNX Runtime's names for its providers."""

CPU = "CPUExecutionProvider"
CUDA = "CUDAExecutionProvider"
TENSORRT = "TensorrtExecutionProvider"
WEBGPU = "WebGpuExecutionProvider"

ON_CUDA = (CUDA, TENSORRT, "NvTensorRTRTXExecutionProvider")
ON_GPU = (*ON_CUDA, WEBGPU, "DmlExecutionProvider", "MIGraphXExecutionProvider", "ROCMExecutionProvider")
TAKES_NO_NODES = "AzureExecutionProvider"  # every CPU build lists it
