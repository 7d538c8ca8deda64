"""Reading rows, finding their prompts and answers, and tokenizing them."""
