"""MaxSim on a CPU: the reference, the SIMD kernel, and the scorers that apply them to a store."""
