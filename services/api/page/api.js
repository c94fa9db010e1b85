export class Unauthorised extends Error {}

export const runPath = (id) => `/${encodeURIComponent(id)}`;

export async function get(path) {
  const token = sessionStorage.getItem("token");
  const response = await fetch(`v1/runs${path}`, {
    headers: token ? { Authorization: `Bearer ${token}` } : {},
    signal: AbortSignal.timeout(30000),
  });
  if (response.status === 401) throw new Unauthorised();
  const answer = await response.json();
  if (!response.ok) throw new Error(answer.detail);
  return answer;
}
