name: HuggingFaceTB/SmolLM2-135M-Instruct  # a hub id, a model folder or a PEFT adapter
dtype: float32                             # float32, or bfloat16 with float32 master weights
init: pretrained                           # pretrained, or random weights of the same shape
trust_remote_code: false                   # allow Python code that comes with the model
revision: null                             # a branch, tag or commit on the hub; null is the main branch
