// The queue and the gallery. Whatever a user wrote goes in through textContent, never as markup.
import { call, showProblem } from "./http.js";

const more = document.querySelector("#more");
const PAGE = 24;
let shown = PAGE;

async function list(query, count) {
  let page = { data: [], has_more: true };
  const videos = [];
  while (page.has_more && videos.length < count) {
    const after = page.last_id ? `&after=${page.last_id}` : "";
    page = await call(`v1/videos?${query}&limit=${Math.min(100, count - videos.length)}${after}`);
    videos.push(...page.data);
  }
  return { videos, hasMore: page.has_more };
}

// Cards are kept between polls, so that a video that plays goes on playing.
function reconcile(holder, videos, template, create, update) {
  const ids = new Set(videos.map(({ id }) => id));
  for (const card of [...holder.children]) if (!ids.has(card.dataset.id)) card.remove();
  videos.forEach((video, index) => {
    let card = [...holder.children].find(({ dataset }) => dataset.id === video.id);
    if (!card) {
      card = document.querySelector(template).content.firstElementChild.cloneNode(true);
      card.dataset.id = video.id;
      card.querySelector(".prompt").textContent = video.prompt;
      create(card, video, `v1/videos/${video.id}`);
    }
    update?.(card, video);
    if (holder.children[index] !== card) holder.insertBefore(card, holder.children[index] ?? null);
  });
}

function act(path, method) {
  call(path, { method }).then(refreshJobs).catch(showProblem);
}

function createWaiting(card, video, path) {
  card.querySelector("button").onclick = () => act(`${path}/cancel`, "POST");
  card.querySelector("img").onload = ({ target }) => (target.hidden = false);
  card.querySelector("img").onerror = ({ target }) => (target.hidden = true);
}

function updateWaiting(card, video) {
  const place = video.status === "queued" ? `number ${video.queue_position} in the queue` : `${video.stage ?? "starting"}, ${video.progress}%`;
  const left = video.eta_seconds === null ? "" : `, about ${Math.ceil(video.eta_seconds)} s left`;
  card.querySelector("progress").value = video.progress;
  card.querySelector(".quiet").textContent = place + left;
  if (video.progress > 0 && video.eta_seconds !== null) {
    card.querySelector("img").src = `v1/videos/${video.id}/content?variant=preview&at=${video.progress}`;
  }
}

function createFinished(card, video, path) {
  const [player, link] = [card.querySelector("video"), card.querySelector("a")];
  if (video.status === "completed") {
    player.src = link.href = `${path}/content`;
    player.poster = `${path}/content?variant=thumbnail`;
  } else {
    player.hidden = link.hidden = true;
  }
  card.querySelector(".problem").textContent = video.error?.message ?? video.report?.drift?.warnings[0] ?? "";
  card.querySelector(".quiet").textContent = `${video.size} · ${Number(video.seconds).toFixed(1)} s · seed ${video.seed}`;
  card.querySelector("button").onclick = () => confirm("Delete this video for good?") && act(path, "DELETE");
}

export async function refreshJobs() {
  const [running, queued, completed, failed] = await Promise.all([
    list("status=in_progress&order=asc", PAGE),
    list("status=queued&order=asc", PAGE),
    list("status=completed", shown),
    list("status=failed", 4),
  ]);
  const waiting = new Map([...running.videos, ...queued.videos.sort((a, b) => a.queue_position - b.queue_position)].map((v) => [v.id, v]));
  reconcile(document.querySelector("#queue"), [...waiting.values()], "#waiting", createWaiting, updateWaiting);
  const finished = [...completed.videos, ...failed.videos].sort((a, b) => b.created_at - a.created_at);
  reconcile(document.querySelector("#gallery"), finished, "#finished", createFinished);
  more.hidden = !completed.hasMore;
}

more.onclick = () => {
  shown += PAGE;
  refreshJobs().catch(showProblem);
};
