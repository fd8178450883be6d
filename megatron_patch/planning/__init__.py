"""What a run will need of memory and time, and the layout that suits it, worked out without building the model."""
