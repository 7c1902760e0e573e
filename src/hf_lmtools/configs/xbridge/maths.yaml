# Runs stages 2 and 3 on worked problems, such as GSM8K's or MetaMathQA's. Add --start_from and --task_data.
instruction: Solve the problem step by step, and end with the answer as a number.
metric: accuracy
max_task_rows: 50000
languages_per_row: 3
validation_sentences: 400  # An answer is only right or wrong, so choosing routes takes more rows.
route_rows: 400
