export async function call(path, options) {
  const response = await fetch(path, options);
  if (response.status === 401) location.reload(); // to the sign-in form
  const body = await response.json();
  if (!response.ok) throw new Error(body.error.message);
  return body;
}

export function showProblem(error) {
  document.querySelector("#problem").textContent = error?.message ?? "";
}
