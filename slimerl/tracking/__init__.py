"""Records a run: its metrics, its console, wandb, TensorBoard and the report."""
