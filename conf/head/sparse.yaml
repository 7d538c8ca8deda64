name: sparse     # exact loss, approximate gradient
chunk_tokens: 0  # tokens whose logits are held at once; 0 chooses for the device
k: 256           # gradient flows through this many top logits and the sampled token
