"""What only train.py needs: datasets, the logger and metrics."""
