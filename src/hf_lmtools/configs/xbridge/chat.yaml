# Runs stages 2 and 3 on instructions, chats, or prompts that the LLM answers itself. Add --start_from and --task_data.
max_task_rows: 50000
max_answer_tokens: 768
stage2: {device_batch_size: 4}
stage3: {device_batch_size: 4}
