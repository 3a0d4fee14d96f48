"""Classify a photograph with the package in shipped/."""

from shipped.predict import encode, load
from skimage.data import chelsea

predict = load()
scores = predict(**encode([chelsea()]))["output"]
print("class", scores[0].argmax())
