name: HuggingFaceTB/SmolLM2-360M-Instruct  # a hub id, a model folder or a PEFT adapter
