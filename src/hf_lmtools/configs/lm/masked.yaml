# A small encoder for fill-mask, feature extraction and classification. It has few targets a row, so it reads more.
objective: masked
epochs: 3
