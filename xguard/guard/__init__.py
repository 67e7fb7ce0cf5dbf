"""The samplers of GUARD (Bergamin et al., 2024), which denoise a window of frames together."""
