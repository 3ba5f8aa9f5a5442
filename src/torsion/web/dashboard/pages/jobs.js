// The page that lists jobs. The server does the searching and paging, so any number of jobs works.

import { getJson } from "../api.js";
import { h } from "../dom.js";
import { capitalised, formatCount } from "../format.js";
import { JOBS_PER_PAGE, elementFilters, jobTable, stateButtons } from "../parts/job_table.js";
import { buttonGroup, card, filterField, pageButtons, remark } from "../parts/widgets.js";

export function jobsPage(app) {
  let page;
  let filters; // Those with which `page` was fetched.

  async function load(isCurrent) {
    const newFilters = elementFilters(app);
    const newPage = await getJson("jobs", {
      ...newFilters,
      text: app.query.get("text")?.trim(),
      user: app.query.get("user")?.trim() || (showsOnlyOwn() ? app.identity.user : ""),
      queue: app.query.get("queue")?.trim(),
      elements: true,
      limit: JOBS_PER_PAGE,
      cursor: app.query.getAll("after").at(-1),
    });
    if (!isCurrent()) return;
    page = newPage;
    filters = newFilters;
  }

  function showsOnlyOwn() {
    return app.query.get("whose") === "mine";
  }

  function filterControls() {
    const owners = [
      ["", "Everyone"],
      ["mine", "Mine"],
    ];
    const chooseOwner = (whose) => app.setQuery({ whose, user: null, after: null });
    return [
      h(
        ".tools",
        { key: "fields" },
        filterField(app, "text", "Search", "Name, number, user, account or node"),
        !showsOnlyOwn() && filterField(app, "user", "User"),
        filterField(app, "queue", "Queue"),
        filterField(app, "node", "Node"),
        buttonGroup(owners, showsOnlyOwn() ? "mine" : "", chooseOwner),
      ),
      h(".tools", { key: "states" }, stateButtons(app)),
    ];
  }

  function describeCount() {
    const count = page.items.reduce((sum, job) => sum + job.matches, 0);
    const pageNumber = app.query.getAll("after").length + 1;
    const extent = pageNumber > 1 || page.next !== null ? `on page ${pageNumber}` : "in all";
    const noun = count === 1 ? "job or element" : "jobs and elements";
    return `${formatCount(count)} ${noun} ${extent}`;
  }

  function view() {
    const isLaterPage = app.query.has("after");
    return card(
      "Jobs",
      null,
      filterControls(),
      page.items.length
        ? jobTable(page.items, filters)
        : remark(isLaterPage ? "No more jobs match." : "No job matches."),
      pageButtons(app, page.next, page.items.length > 0 && describeCount()),
    );
  }

  const title = () => capitalised(`${filters.outcome || filters.state || ""} jobs`.trim());
  return { load, view, title };
}
