name: fused      # exact: logits, loss and gradient in one pass per chunk
chunk_tokens: 0  # tokens whose logits are held at once; 0 chooses for the device
