# mutoscope render --shots samples/storyboard.yaml --model demo -o film.mp4
- prompt: a red ball moving left on a black background
  seconds: 2
- prompt: a red ball moving up on a black background # carries on from the shot before
  seconds: 2
- prompt: a blue square moving down on a white background
  seconds: 3
  cut: true
- prompt: a red square moving up on a grey background
  input_reference: first-frame.png # a shot with an image of its own is a cut too
  seconds: 2
