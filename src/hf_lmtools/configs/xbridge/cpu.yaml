# Trains a bridge in about ten minutes on two cores, with a small translator and an LLM the size of SmolLM2-135M.
# Add --translator and --languages, and --data if you have some.
llm: HuggingFaceTB/SmolLM2-135M-Instruct
validation_sentences: 24
warm_start: {encoder_steps: 2000, decoder_steps: 500}
stage1: {learning_rate: 1.0e-3, batch_size: 8, max_steps: 440, eval_steps: 220, save_steps: 50}
stage1_decoder: {learning_rate: 1.0e-4, max_steps: 80, state_passes: 2}
