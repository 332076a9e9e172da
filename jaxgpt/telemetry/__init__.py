"""What a run reports: metrics, log lines, TensorBoard, Weights & Biases, and the HTML report."""
