# Runs stages 2 and 3 on articles and their summaries, such as XL-Sum's English. Add --start_from and --task_data.
instruction: Summarise the text in one or two sentences.
metric: rouge_l
max_task_rows: 20000
max_answer_tokens: 128
stage2: {device_batch_size: 2}  # The LLM reads each article twice: mapped, and as plain tokens.
stage3: {device_batch_size: 4}
