"""The insides of the fused and sparse heads."""
