# About ten minutes on two cores, with a small translator and an LLM of the size of SmolLM2-135M.
llm: HuggingFaceTB/SmolLM2-135M-Instruct
validation_sentences: 24
warm_start: {sentences: 29000, encoder_steps: 3000, decoder_steps: 600}
stage1: {learning_rate: 1.0e-3, batch_size: 8, max_steps: 400, eval_steps: 200, save_steps: 100}
stage1_decoder: {learning_rate: 1.0e-4, max_steps: 120, state_passes: 3}
