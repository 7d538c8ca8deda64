name: arithmetic        # generated sums of two numbers up to 20
rewards: [number]       # number, math, exact, characters, choice, r1_format, length_penalty, module:function or file.py:function
reward_weights: []      # one per reward; empty weighs each 1
require_finished: true  # from a built-in reward that compares answers, a cut-off completion earns 0; with null, only for a marked answer that it closed; with false, as any other
free_tokens: 0          # length_penalty is 0 up to here, and falls to -1 at max_new_tokens
prompt_template: null   # builds the prompt from columns, as in '{question}\n{choices}'; also Jinja, or a file
system_prompt: null     # replaces or adds the first, system message
chat_template: null     # Jinja text, or a file of it, to use instead of the tokenizer's
chat_template_kwargs: {}  # arguments for the chat template, as in {enable_thinking: false}
prompt_format: auto     # chat, text, or auto: text in a column named prompt stays text, the rest is chat
tools: []               # functions that the model may call: calculator, module:function or file.py:function
environment: null       # a class with reset, tools as methods and maybe get_reward: module:Class or file.py:Class
