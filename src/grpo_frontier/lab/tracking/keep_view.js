// MLflow applies a saved view once, and forgets it on a reload or on Back. What it does keep is
// the browser's own view of the experiment. So a link to one of our views is merged into that,
// before MLflow starts. The storage keys are those of MLflow's UI, which it does not document;
// tests/lab/tracking/test_pages.py checks them against the installed version.
(() => {
  const LAYOUT = "mlflow.workflowType_v1";
  const read = (key) => JSON.parse(localStorage.getItem(key));
  const write = (key, value) => localStorage.setItem(key, JSON.stringify(value));

  function savedView(experiment, key) {
    const request = new XMLHttpRequest(); // synchronous, to finish before MLflow reads its state
    request.open("GET", `ajax-api/2.0/mlflow/experiments/get?experiment_id=${experiment}`, false);
    request.send();
    const tags = JSON.parse(request.responseText).experiment?.tags ?? [];
    const tag = tags.find((tag) => tag.key === `mlflow.sharedViewState.${key}`);
    return tag && JSON.parse(JSON.parse(tag.value).state);
  }

  // Our columns and charts go first, and the user's own stay.
  function merged(view, own) {
    const state = { ...own, ...view, columnWidths: { ...own.columnWidths, ...view.columnWidths } };
    for (const list of ["selectedColumns", "columnOrder"]) {
      state[list] = [...new Set([...view[list], ...(own[list] ?? [])])];
    }
    for (const list of ["compareRunSections", "compareRunCharts"]) {
      const theirs = (own[list] ?? []).filter((item) => !item.uuid?.startsWith("sweep"));
      state[list] = [...view[list], ...theirs];
    }
    return state;
  }

  function keepView() {
    const [, experiment, search] = location.hash.match(/^#\/experiments\/(\d+)\/runs\?(.*)/) ?? [];
    const query = new URLSearchParams(search);
    const key = query.get("viewStateShareKey");
    const view = key?.startsWith("grpo-frontier-") && savedView(experiment, key);
    if (!view) return false;

    const stored = `MLflowLocalStorage-1.1-ExperimentPage-["${experiment}"]-ReactComponentState`;
    write(stored, merged(view, read(stored) ?? {}));
    write(LAYOUT, "machine_learning");
    query.delete("viewStateShareKey");
    for (const name of ["searchFilter", "orderByKey"]) {
      if (!query.has(name)) query.set(name, view[name]);
    }
    history.replaceState(history.state, "", `#/experiments/${experiment}/runs?${query}`);
    return true;
  }

  // MLflow's own links name no layout, and its default is the one for traces.
  write(LAYOUT, read(LAYOUT) ?? "machine_learning");
  // On a first visit the assistant would open itself over a quarter of the window.
  write("mlflow.assistant.fab.autoOpenedOnFirstLoad_v1", true);
  keepView();
  // A link pasted into an open tab, or Back to one that was chosen under Views, loads no page.
  addEventListener("popstate", (event) => {
    if (keepView()) {
      event.stopImmediatePropagation();
      location.reload();
    }
  });
})();
