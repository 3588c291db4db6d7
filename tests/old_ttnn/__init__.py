"""CI's only run of real kernels: ttnn 0.60.1 on the wolfpine simulator, since no package registry has ttsim."""
