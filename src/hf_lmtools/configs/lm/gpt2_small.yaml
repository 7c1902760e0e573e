# Trains a model with GPT-2 small's shape and tokenizer on a GPU. The learning rate is not tuned.
tokenizer: openai-community/gpt2
model: {hidden_size: 768, num_hidden_layers: 12, num_attention_heads: 12}
sequence_length: 1024
batch_size: 256
device_batch_size: 32
learning_rate: 2.0e-3
