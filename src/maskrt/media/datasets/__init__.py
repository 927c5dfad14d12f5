"""Readers for COCO, YOLO, Pascal VOC and label-map datasets."""
