# Trains a bridge in under an hour on one core, with a small translator and an LLM the size of SmolLM2-135M.
# Add --translator and --languages, and --data if you have some.
llm: HuggingFaceTB/SmolLM2-135M-Instruct
bridge: {encoder_mapping_ratio: 12}  # A narrow translator's mapping is otherwise too small to hold a vocabulary.
warm_start: {texts: 90000, encoder_steps: 5000, decoder_steps: 1500}
stage1: {learning_rate: 4.0e-4, batch_size: 16, max_steps: 1200, eval_steps: 600, save_steps: 100}
stage1_decoder: {learning_rate: 1.0e-4, max_steps: 380, state_passes: 3, save_steps: 100}
