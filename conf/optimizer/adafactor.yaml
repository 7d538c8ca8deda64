name: adafactor  # no momentum, and a second moment for each row and column; lossy
