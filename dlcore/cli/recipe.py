"""How `dlcore train` trains, unless a flag says otherwise."""

EPOCHS = 5
BATCH_SIZE = 128
PEAK_RATE = 3e-3
LABEL_SMOOTHING = 0.1
VALIDATION_FRACTION = 0.1  # Held out only when the data has no test split.
