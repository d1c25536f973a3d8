//! Neither a baseline nor the known failures let a planted regression pass.

mod plants;

#[test]
fn every_plant_is_caught_against_a_baseline() {
    plants::all().iter().for_each(|plant| plant.assert_caught(true, &["--seed=1", "--cases=6000"]));
}

#[test]
fn every_plant_is_caught_beside_the_known_failures() {
    plants::all().iter().for_each(|plant| plant.assert_caught(false, &["--seed=1", "--cases=6000"]));
}
