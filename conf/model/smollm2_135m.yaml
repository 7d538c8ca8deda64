name: HuggingFaceTB/SmolLM2-135M-Instruct  # a hub id, a model folder or a PEFT adapter
init: pretrained                           # pretrained, or random weights of the same shape
trust_remote_code: false                   # allow Python code that comes with the model
revision: null                             # a branch, tag or commit on the hub; null is the main branch
master_weights: true                       # in 16 bits, keep float32 weights and gradient sums too
quantize: none                             # none, or nf4 for a frozen 4-bit base under LoRA
