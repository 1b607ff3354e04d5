// One viewer, and the ways to mount it.
export { embed } from "./hosts/embed";
export { mount } from "./hosts/mount";
export { widget } from "./hosts/widget";
