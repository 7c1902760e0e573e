# Trains a small encoder for fill-mask, feature extraction and classification.
objective: masked
epochs: 3  # Masking gives few targets per row, so it needs more epochs.
