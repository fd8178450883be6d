# V*'s mixture, 15 : 4 : 4 : 15. Copy it next to the shards: paths start from this file.
__module__: megatron.energon
__class__: MetadatasetV2
splits:
  train:
    blend:
      # Detection and segmentation
      - {path: objects365, weight: 7.5}
      - {path: coco_stuff, weight: 3.75}
      - {path: paco, weight: 3.75}
      # Referring expressions
      - {path: refclef, weight: 1}
      - {path: refcoco, weight: 1}
      - {path: refcoco_plus, weight: 1}
      - {path: refcocog, weight: 1}
      # Phrase grounding
      - {path: flickr, weight: 2}
      - {path: mixed, weight: 2}
      # Dialogues
      - {path: where, weight: 10}
      - {path: instruct, weight: 5}
  val:
    blend:
      - {path: refcoco}
