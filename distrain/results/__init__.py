"""What a run hands over: `final/`, exports, their companion files and the model card."""
