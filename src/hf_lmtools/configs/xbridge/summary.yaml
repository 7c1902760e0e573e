# Stages 2 and 3 on articles and their summaries, such as XL-Sum's English. Add --start_from and --task_data.
instruction: Summarise the text in one or two sentences.
metric: rouge_l
max_task_rows: 20000
max_answer_tokens: 128
stage2: {device_batch_size: 2}  # an article is read twice, mapped and as it was typed
stage3: {device_batch_size: 4}
