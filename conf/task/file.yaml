name: file               # your own rows; check them with: grpo-frontier preview
path: null               # a JSONL, JSON, CSV, TSV or Parquet file, or a dataset folder
eval_path: null          # the held-out file or folder; null holds rows of the training data out
dataset: null            # a hub dataset, read when path is null
subset: null             # the dataset's configuration, if it has several; with task=reasoning_gym, its data set
split: train             # the dataset's split to train on
eval_split: null         # the held-out split, of eval_path if that is set; null takes eval_path's test or validation split
prompt_column: null      # null recognises prompt, messages, question, problem and the like
answer_column: null      # null recognises answer, ground_truth, reward_model.ground_truth and the like
encoding: null           # of a text file, such as cp1251; null detects it
delimiter: null          # between the cells of a table; null detects comma, semicolon, tab and |
decimal_mark: auto       # of numeric answers: point, comma, or auto, which stops where it cannot tell
skip_bad_rows: false     # leave out and count rows with no usable prompt or answer, instead of stopping
require_finished: null   # a cut-off completion earns only for a marked answer that it closed
