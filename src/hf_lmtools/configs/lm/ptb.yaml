# Word-level Penn Treebank on two cores: a tied causal model of 5.7M parameters.
tokenizer: word
vocab_size: 10004
document: file
model: {dropout: 0.1}
sequence_length: 64
epochs: 3
weight_decay: 0.5
