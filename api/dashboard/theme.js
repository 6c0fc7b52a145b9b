// Sets the theme before the first paint, so a dark page never flashes white. Hence not a module.
{
  const system = matchMedia("(prefers-color-scheme: dark)");
  const apply = () => {
    const chosen = localStorage.getItem("tunery.theme");
    document.documentElement.dataset.theme = chosen ?? (system.matches ? "dark" : "light");
    dispatchEvent(new Event("themeapplied"));
  };
  system.addEventListener("change", apply);
  addEventListener("themechosen", apply);
  apply();
}
