"""The tests use real environments, wheels, installers, Jupyter kernels, child processes and a loopback index.

Only the hardware is faked: an `nvidia-smi`, and a stand-in CUDA provider and driver in front of the real CPU runtime.
Their clock moves only when it is told to. The stand-in NVIDIA libraries are real ELF files, so the loader searches for
them as it does for NVIDIA's. Faults and kills come through Python's audit hooks. Earlier releases run from git.
`.ci/run` installs pixi, and Mesa's lavapipe for WebGPU; without them those tests skip.

    EXHAUSTIVE=1     runs every case of a scenario, and not a fixed sample
    FRESH_PYTHON=1   gives each run of the tool a new interpreter; on Linux most are forked, which halves their time
    EVERY_STEP=1     has test_every_step.py send real signals at every file operation
    PROGRAMS=N       draws more programs for test_same_as_untuned.py
    LAYOUT_SEED=N    draws other layouts for test_layouts.py
"""
