"""The evaluation metrics. Each module scores one video, then pools videos in `aggregate_scores`.

The metrics do not depend on datasets: the ground truth and the prediction must agree in size, frame
indices and category ids. Scores are in percent. In shapes, G is the number of ground-truth objects
and P the number of predictions.
"""

Scores = dict[str, float]
