defaults:
  seconds: 2
videos:
  - prompt: a blue ball moving up on a white background
    seed: 5
  - prompt: a red square moving right on a grey background
    input_reference: first-frame.png
