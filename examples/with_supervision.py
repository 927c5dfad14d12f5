"""Pass the results to supervision, to blur people. Needs the extra `supervision`."""

import supervision as sv
from PIL import Image

import maskrt
from maskrt.media.images import sample_photos

image = Image.open(sample_photos()[0])
detections = maskrt.load("usd-yolov4-tiny")(image).to_supervision()
people = detections[detections["class_name"] == "person"]

scene = sv.BlurAnnotator().annotate(image, people)
sv.PolygonAnnotator().annotate(scene, people).save("blurred.jpg")
print("Blurred:", ", ".join(people["class_name"]))
