name: chunked    # exact: logits by chunk, all kept for the backward pass
chunk_tokens: 0  # tokens per chunk; 0 chooses for the device
