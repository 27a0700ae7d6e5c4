"""The two training loops, and the hand-over of GPU memory between the trainer and the engines."""
