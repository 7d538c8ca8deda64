name: vllm          # vLLM, with its own copy of the weights; see docs/gpu.md
memory_share: null  # of the budget or the device, for vLLM's weights and KV cache; null is what the batch needs
