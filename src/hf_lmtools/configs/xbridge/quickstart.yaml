# Trains a first bridge from public backbones on two cores, with no data. scripts/quickstart runs this recipe.
llm: HuggingFaceTB/SmolLM2-135M-Instruct
translator: google-t5/t5-small
languages: [de, fr]
written_sentences: 1600
max_sentences: 1600
validation_sentences: 32
route_rows: 0  # The quickstart ends with a comparison of its own.
articleless_share: 0  # Every language that these backbones read has articles.
warm_start: {encoder_steps: 500, decoder_steps: 400}
stage1: {learning_rate: 5.0e-4, batch_size: 8, max_steps: 80}
stage1_decoder: {learning_rate: 2.0e-4, batch_size: 16, max_steps: 80, state_passes: 1}
training: {scored_rows: 64}
