name: topk  # entropy of the top k logits, renormalised; reads low
k: 256      # logits kept; 0 means exact
