// Cards are kept between looks at the server, so that a video goes on playing and the focus stays put.
import { $, $$ } from "./dom.js";

let made = 0;

// `cardFor(video, earlier)` returns the video's card, which may be the earlier one.
export function arrange(holder, videos, cardFor) {
  const earlier = new Map([...holder.children].map((card) => [card.dataset.id, card]));
  const cards = videos.map((video) => {
    const card = cardFor(video, earlier.get(video.id));
    card.dataset.id = video.id;
    return card;
  });
  const wanted = new Set(cards);
  for (const card of earlier.values()) {
    if (!wanted.has(card)) remove(card);
  }
  cards.forEach((card, index) => {
    if (holder.children[index] !== card) holder.insertBefore(card, holder.children[index] ?? null);
  });
}

function remove(card) {
  if (card.contains(document.activeElement)) $("h2", card.closest("section")).focus({ preventScroll: true });
  card.remove();
}

// A screen reader then says which video each button acts on.
export function showPrompt(card, text) {
  const prompt = $(".prompt", card);
  prompt.textContent = text;
  prompt.id = `prompt-${made++}`;
  for (const action of $$("button, a", card)) action.setAttribute("aria-describedby", prompt.id);
}
