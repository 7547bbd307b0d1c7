// Runs as a worker, whose timers a browser does not slow down in a background tab. The message is the interval.
onmessage = ({ data }) => setInterval(() => postMessage(null), data);
