"""Photos with boxes, in Pascal VOC, COCO, YOLO or CSV form."""
