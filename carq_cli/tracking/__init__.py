"""Association of detections across frames: from a state and detections to ids and a new state."""
